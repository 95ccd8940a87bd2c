"""Run `module:function` as a console script would: no arguments, and the rest in `sys.argv`."""

import pkgutil
import sys

if __name__ == "__main__":
    del sys.argv[0]
    result = pkgutil.resolve_name(sys.argv[0])()
    sys.exit(result if type(result) is int else 0)
