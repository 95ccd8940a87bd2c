"""The checks of `resil doctor`. There is no public interface but the command."""
