"""What a run is: the validated model, and how flags and job files become one."""
