"""The command-line interface, `python -m lit_wm`."""
