import sys

from launcher.cli.main import program

sys.exit(program())
