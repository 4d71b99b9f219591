"""The job store, the queue and the child process that runs a job."""
