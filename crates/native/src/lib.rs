//! The census, recorder, baselines and diffs of native memory.
