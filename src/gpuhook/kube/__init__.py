"""What runs in the chart's pod, around the NRI plugin."""
