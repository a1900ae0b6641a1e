"""The choices that only CUDA needs. Each is written into the IR or the plan, and the emitter follows it."""
