"""Snapshots leave out the frozen weights that they already hold."""

import pytest


@pytest.mark.thorough
def test_a_frozen_weight_is_copied_again_only_if_it_changes(work):
    work.script("""
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode
        from resil.checkpoint import Checkpointer
        class Copies(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function is torch.ops.aten.copy_.default and args[1].numel() == 200 * 200:
                    copied.append(args[1].data_ptr())
                return function(*args, **kwargs or {})
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(4)))
        still, codebook, late, trained = (layer.weight for layer in model)
        model[:3].requires_grad_(False)
        with Checkpointer("ckpt", {"model": model}) as checkpoints:
            if checkpoints.restore():
                true = torch.load("true.pt")
                torch.testing.assert_close(model.state_dict(), true, rtol=0, atol=0)
                sys.exit()
            for step in range(1, 9):
                codebook.data[100 + step] += 1  # No counter and no sample shows this.
                if step == 7:
                    late[5] = 0
                with Copies():
                    copied = []
                    checkpoints.snapshot(step)
                assert (still.data_ptr() in copied) == (step <= 2), step
            torch.save(model.state_dict(), "true.pt")
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--max-restarts=1", "train.py").expect(0)
    assert "resuming after step 8" in output
