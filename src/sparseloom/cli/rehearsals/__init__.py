"""Parts of a job on generated rows, which are run only so that their kernels are compiled."""
