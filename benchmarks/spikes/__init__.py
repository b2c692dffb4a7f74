"""What each rule of the trigger is worth, on recorded traces of healthy runs."""
