"""usage: make_seeds.py FOLDER. Writes the modules of random programs there, for the fuzzers."""

import sys
from pathlib import Path

from random_programs import Program
from test_differential import module_of


def main(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in range(400):
        text = str(module_of(Program(seed), "f"))
        # Longer ones are slower, and no more varied.
        if len(text) < 1200:
            Path(folder, f"random_{seed}.kir").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
