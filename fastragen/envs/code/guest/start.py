"""The sandbox's first code: read the job, load the other modules from it, set the limits and run it."""

import marshal
import os
import site
import sys


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "r+b", buffering=0) as file:
        modules, limits, parent, role, arguments = marshal.loads(file.read())
        names = {}
        for name, code in modules:
            module = sys.modules[name] = type(sys)(name)
            exec(code, vars(module))
            names.update(vars(module))
        names["confine"](limits, parent)
        file.truncate(0)  # tells the trainer that whatever follows is the code's own doing
    site.setquit()
    sys.setrecursionlimit(10_000)
    names[role](*arguments)


if __name__ == "__main__":
    ours = sys.modules["__main__"]  # kept alive when a program takes its place
    main()
