"""A trained model at work: `model` loads one, which then scores, explains and recommends, here or on workers."""
