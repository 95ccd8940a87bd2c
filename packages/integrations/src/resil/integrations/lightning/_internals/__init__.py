"""resil's use of Lightning's internals, which tests/integrations/lightning/test_lightning.py pins.

Lightning has no hook that can choose the checkpoint, none at the end of an iteration, and no
way to leave signals alone. Its loops also resume wrongly in ways that lose or repeat data.
"""
