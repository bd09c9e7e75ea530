"""Sends a job's steps to MLflow, and its results to a bucket. See destinations.proto."""
