"""What people and CI systems read, made from run records alone."""
