"""Running a .pte file in ExecuTorch."""
