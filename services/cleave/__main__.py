"""`python -m cleave`"""

from cleave.cli.main import main

main(prog_name="cleave")
