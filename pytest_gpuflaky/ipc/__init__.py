"""What passes between the processes of a run. Runs in all of them."""
