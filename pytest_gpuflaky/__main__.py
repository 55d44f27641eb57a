from pytest_gpuflaky.cli import main

main(prog_name="gpuflaky")
