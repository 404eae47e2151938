"""What job a fit is, so that only the same job resumes it. Start at `job.py`."""
