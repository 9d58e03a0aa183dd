"""Test AP in Swelam et al. (arXiv 2511.07236), on TabPFN v2, read from its figures to ±0.01."""

SOURCE = "read from the paper's figures, on TabPFN v2"

# Medians over test tables, from Figures 3 and 6.
AP_BY_LAYER = dict(
    enumerate((0.51, 0.70, 0.84, 0.89, 0.89, 0.88, 0.83, 0.80, 0.62, 0.66, 0.64, 0.54), 1)
)
AP_BY_WEIGHTS = {"pretrained": 0.89, "random": 0.27, "pre-encoder": 0.50, "worse": 0.77}
AP_BY_PROBE = {"standard": 0.89, "evolving": 0.85, "no-decoder": 0.57}

# By the number of variables, from Figure 2.
AP_BY_SIZE = {
    "standard": {5: 0.98, 7: 0.96, 10: 0.89, 15: 0.81, 20: 0.73},
    "avici": {5: 0.995, 7: 0.99, 10: 0.98, 15: 0.97, 20: 0.94},
    "gies": {5: 0.67, 7: 0.57, 10: 0.49, 15: 0.44, 20: 0.36},
}
