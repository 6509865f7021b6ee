"""What is judged: a reference, its workloads and their inputs."""
