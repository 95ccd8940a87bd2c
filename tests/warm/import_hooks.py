"""Make resil's `after_import` have its usual effect on a module that the server has imported.

It usually runs before any other module can copy a name. So when it replaces `init_process_group`
in `distributed_c10d`, `torch.distributed` gets the replacement. In a fork the copies exist already.
"""

import sys
from types import ModuleType

from resil.core.hooks import after_import as hooks

_real_after_import = hooks.after_import


def install():
    _replace_copies("after_import", _real_after_import, _after_import)


def _after_import(name, callback):
    module = sys.modules.get(name)
    before = dict(vars(module)) if module else {}
    _real_after_import(name, callback)
    for key, old in before.items():
        new = vars(module).get(key, old)
        if new is not old and callable(old):
            _replace_copies(key, old, new)


def _replace_copies(key, old, new):
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(key) is old:
            setattr(module, key, new)
