"""The native exports of labeling tools: labelme, CVAT, Label Studio and Create ML."""
