"""In the child: loads a workload, and runs it with chosen configs."""
