"""Takes the flags and keywords of vLLM and FastDeploy: each works, is said to have no effect, or is refused."""
