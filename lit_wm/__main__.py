import sys

from lit_wm.cli.main import main

sys.exit(main(sys.argv[1:]))
