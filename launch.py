"""The installed commands. `scripts/build_hook.py` turns the flat files into the package `icap`."""


def train() -> None:
    from commands.train import main

    main()


def evaluate() -> None:
    from commands.evaluate import main

    main()


def convert() -> None:
    from convert import main

    main()
