from actop.cli import main

main(prog_name="actop")
