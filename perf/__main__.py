"""python -m perf [BENCHMARK ...]: prints each figure beside its target."""

import click
import torch

from perf import (
    calls,
    compare,
    convolutions,
    embedding,
    exported,
    fused,
    gpu,
    gpu_convolutions,
    gpu_products,
    models,
    products,
    programs,
    quantize,
    rows,
    steady,
    vocabulary,
)
from perf.harness import Run

ON_CPU = [
    *(compare.sweep, compare.sweep64, compare.modern, compare.large),
    *(steady.tuning, steady.values, steady.bandwidth, steady.sizes, steady.busy),
    *(steady.startup, steady.memory, fused.formulas, fused.small_tensor),
    *(calls.beside_blas, calls.ordinary, vocabulary.functions, vocabulary.literature),
    *(rows.rows, rows.first_axis, products.linear),
    *(embedding.embedding, embedding.embedding_memory),
    *(convolutions.conv, convolutions.conv_gradients, convolutions.conv_memory),
    *(programs.encoder, programs.first_sentence, programs.training),
    exported.exported,
]
ON_EITHER = [
    fused.gated,
    fused.snake,
    fused.autograd,
    quantize.quantize,
    vocabulary.lstm,
    rows.attention,
    products.tile_memory,
    embedding.uneven_bags,
    models.compiled,
    models.llama,
]
ON_GPU = [gpu.gpu_calls, gpu.gpu_bandwidth, gpu.gpu_views, calls.gpu_arrays, rows.gpu_rows]
ON_GPU += [gpu_products.through_gpu, gpu_products.gpu_products, embedding.gpu_embedding]
ON_GPU += [gpu_convolutions.conv_through_gpu, gpu_convolutions.gpu_conv, models.patched]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in ON_CPU + ON_EITHER + ON_GPU}


@click.command(epilog="\n\n".join(f"{name}: {each.__doc__}" for name, each in BENCHMARKS.items()))
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[BENCHMARK]...")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Only this one.")
@click.option("--quick", is_flag=True, help="Check only that they work; the figures mean nothing.")
def main(names, device, quick):
    """Runs the named benchmarks, or all that this machine can."""
    has_gpu = torch.cuda.is_available()
    if not has_gpu and (device == "cuda" or any(BENCHMARKS[name] in ON_GPU for name in names)):
        raise click.ClickException("that needs a GPU, and torch finds none")
    run = Run(quick, (device,) if device else ("cpu", "cuda")[: 1 + has_gpu])
    possible = ON_CPU * ("cpu" in run.devices) + ON_EITHER + ON_GPU * ("cuda" in run.devices)
    for benchmark in [BENCHMARKS[name] for name in names] or possible:
        print(f"\n== {benchmark.__name__}: {benchmark.__doc__}", flush=True)
        benchmark(run)


if __name__ == "__main__":
    main()
