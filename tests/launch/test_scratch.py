"""Generated code on a thread with a small stack, and in a process that has run out of memory."""

import pytest

from tests.support import script


def test_no_call_needs_a_large_stack():
    script(
        """
        import platform, threading, numpy as np, actop
        from concurrent.futures import ThreadPoolExecutor
        threading.stack_size(2**19)  # what macOS gives

        def wide_rows():
            row = np.arange(2**16) % 256.0
            tables = actop.EmbeddingTables.quantize([np.stack([row, row + 1])], bits=8)
            assert np.array_equal(tables([0, 1], [0, 2]), [2 * row + 1])
            assert np.array_equal(tables([1], [0, 1], mode="none"), [row + 1])
            assert np.array_equal(tables([1] * 2100, [0, 2100], mode="mean"), [row + 1])

        def sum_of(count):
            names = [f"x{place}" for place in range(count)]
            return actop.activation(eval(f"lambda {', '.join(names)}: {' + '.join(names)}"))

        def many_arrays():
            total = sum_of(250)
            for _ in range(2):  # planned, and then on the short path
                assert total(np.ones((1,) * 64), *[1.0] * 249) == 250

        def many_summed_gradients():
            x = np.ones((3, 100))
            _, *summed = sum_of(36).backward(x, x, *[x[0]] * 35)
            assert np.array_equal(summed, np.full((35, 100), 3))

        with ThreadPoolExecutor(1) as thread:
            for case in (wide_rows, many_arrays, many_summed_gradients):
                if platform.machine() in ("aarch64", "arm64"):
                    case()  # since LLVM's back end for Arm has frames of 490 KB
                thread.submit(case).result()
        """
    )


@pytest.mark.glibc
def test_running_out_of_memory_is_an_error_and_the_next_call_works():
    script(
        """
        import contextlib, ctypes, resource, numpy as np, actop
        from actop.kernels.cpu import Cpu
        from actop.launch.cpu.processor import processor
        malloc, free = (libc := ctypes.CDLL(None)).malloc, libc.free
        malloc.restype, free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

        @contextlib.contextmanager
        def starved():
            "No block of 16 KB is left, but Python still finds small ones."
            before, taken = resource.getrlimit(resource.RLIMIT_AS), []
            small = [malloc(2**12) for _ in range(512)]
            resource.setrlimit(resource.RLIMIT_AS, (0, before[1]))
            # qemu ignores the limit, and the loop would then take all the machine's memory.
            assert resource.getrlimit(resource.RLIMIT_AS)[0] == 0, "the limit was ignored"
            while block := malloc(2**14):
                taken.append(block)
            for block in small[::2]:
                free(block)
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_AS, before)
                for block in taken + small[1::2]:
                    free(block)

        draw = np.random.default_rng(0).random
        a, rows = draw((300, 300)), draw((8, 9000))
        images, filters = draw((2, 32, 20, 20)), draw((32, 32, 3, 3))
        bags, many = (np.zeros(200, int), np.arange(201)), [1.0] * 15
        total = actop.activation(lambda a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p: a + p)
        calls = {
            "product": lambda out: actop.matmul(a, a, out=out),
            "convolution": lambda out: actop.conv2d(images, filters, out=out),
            "rows": lambda out: actop.softmax(rows[:, ::2], out=out),
            "bags": lambda out: tables(*bags, out=out),
            "many operands": lambda out: total(a, *many, out=out),
        }
        if not processor().has_fma:
            del calls["product"]  # which BLAS makes
        for Cpu.parallel in ("never", "always"):
            tables = actop.EmbeddingTables.quantize([rows])
            for name, call in calls.items():
                out = call(None)
                if Cpu.parallel == "always":  # another layout, so that the call is planned anew
                    out = np.empty((*out.shape[:-1], out.shape[-1] + 1), out.dtype)[..., 1:]
                expected = call(out).copy()
                with contextlib.suppress(MemoryError), starved():
                    call(out)
                    raise AssertionError(f"{name} found memory")
                out[...] = 0
                assert np.array_equal(call(out), expected), name
        """,
        MALLOC_ARENA_MAX="1",  # so that worker threads have no reserve of their own
    )
