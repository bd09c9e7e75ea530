"""Turns a job's model and data into what a rank needs; see proto/temper/v1/prepare.proto."""
