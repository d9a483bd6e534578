from models import gan


def test_the_drawings_come_to_have_the_digits_means_and_spreads():
    drawings = gan.train(real := gan.digits(), steps=600)
    assert (drawings.mean(0) - real.mean(0)).abs().mean() < 0.04  # untrained: 0.27
    assert (drawings.std(0) - real.std(0)).abs().mean() < 0.06  # untrained: 0.21
