"""Does random things to the files in its folder, and prints all that it sees of them."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path

rng, top = random.Random(sys.argv[1]), Path.cwd()


def name():
    parts = [
        rng.choice(["a", "b", "d", "d", "e", "link", "new", ".."])
        for _ in range(rng.choice([1, 1, 2, 2, 3]))
    ]
    path = Path(*parts)
    return (
        path
        if path.resolve().is_relative_to(top) and path.resolve() != top and path.name != ".."
        else name()
    )


def write(mode):
    with name().open(mode) as file:
        return file.write(str(rng.random()))


def by_descriptor():
    folder = os.open(name(), os.O_RDONLY)
    try:
        os.fchmod(folder, os.fstat(folder).st_mode)
        os.close(os.open("a", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=folder))
    finally:
        os.close(folder)


def inside():
    os.chdir(name())
    try:
        Path("b").write_text("inside")
        return str(Path.cwd().relative_to(top)), sorted(path.name for path in Path().iterdir())
    finally:
        os.chdir(top)


ACTIONS = [
    *(lambda mode=mode: write(mode) for mode in ("w", "a", "x", "r+")),
    lambda: name().read_text(),
    lambda: name().unlink(),
    lambda: name().rmdir(),
    lambda: name().mkdir(),
    lambda: name().rename(name()) and None,
    lambda: name().rename(name()) and None,
    lambda: name().symlink_to(rng.choice(["a", "d", "e/a", top / "d"])),
    lambda: os.truncate(name(), 2),
    lambda: name().chmod(0o755),
    lambda: os.utime(name(), (5, 5)),
    lambda: shutil.rmtree(name()),
    lambda: shutil.copy2(name(), name()) and None,
    by_descriptor,
    inside,
]

for _ in range(60):
    try:
        print(rng.choice(ACTIONS)())
    except RuntimeError:
        print("a loop of links")
    except OSError as error:
        print(errno.errorcode.get(error.errno))
for folder, folders, files in sorted(os.walk(".")):
    for path in (Path(folder, each) for each in sorted(folders + files)):
        print(path, path.is_symlink(), path.is_file() and (path.read_text(), path.stat().st_mode))
