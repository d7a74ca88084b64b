"""The subcommands of `tridnn`. Each has `add_arguments` and `run`, and its docstring is its help."""
