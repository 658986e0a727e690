"""What a job will take, worked out from the job and the facts."""
