"""The accuracies that Gu et al. (2021) report."""

# Chunks a layer -> percentage of blocks modified -> accuracy.
TABLE_1 = {
    2: {4: 92.47, 8: 91.14, 12: 90.20, 16: 88.45},
    4: {10: 92.22, 20: 90.89, 30: 89.12, 40: 87.55},
    5: {10: 92.46, 20: 91.16, 30: 90.29, 40: 88.47},
    8: {10: 93.77, 20: 92.01, 30: 91.35, 40: 90.84},
}
# Photos -> before and after marking.
TABLE_2 = {"COCO 2014": (96.02, 95.51), "COCO 2017": (96.10, 95.58), "BOSS": (96.05, 95.52)}
# Bits -> with their marks, and with Uchida's.
TABLE_3 = {256: (95.56, 95.45), 512: (95.56, 95.46), 1024: (95.55, 95.46), 2048: (95.55, 95.46)}
