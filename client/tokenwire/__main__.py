from tokenwire.cli import main

main(prog_name="tokenwire")
