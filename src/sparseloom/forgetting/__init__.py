"""`sparseloom forget`: erasing people from a run's folder. `erase.py` has the steps."""
