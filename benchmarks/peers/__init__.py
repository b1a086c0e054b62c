"""The comparison with llama.cpp and OpenVINO. docs/performance.md says how to run it."""
