"""Where runs are kept, on a disk or in an object store, and which job may write there."""
