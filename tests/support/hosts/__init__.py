"""One `train(scene, job)` for each host. All take the same scene and give the same `Result`."""
