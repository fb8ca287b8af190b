from capkit.cli import main

main(prog_name="capkit")
