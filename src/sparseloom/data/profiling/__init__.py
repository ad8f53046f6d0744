"""What the columns hold, from which their roles and rules are guessed."""
