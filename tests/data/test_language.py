"""Short or odd English is never taken for another language, since that would refuse a user's file.

The texts are model-written.
"""

import subprocess
import sys

import pytest

from everlearn.data.language import non_english_share


@pytest.mark.parametrize(
    "texts",
    [
        ["reset pin", "refund", "cancel order", "pto balance", "book hotel", "", "?"],
        ["POS STARBUCKS #4411 EL PASO TX", "SQ *LA FITNESS #120 DES MOINES IA", "ACH DELTA AIR #9 SAN JOSE CA"],
        ["12 + 7 =", "9f3ab77c01d2 SKU-4410", "2024-03-02 ERROR nginx upstream timeout", "ids = np.zeros_like(mask)"],
    ],
)
def test_keywords_names_and_code_count_as_english(texts):
    assert non_english_share(texts) == 0


def test_languages_without_accents_are_recognised():
    texts = ["mijn pakket is niet aangekomen", "ingin membatalkan pesanan kemarin", "haluan peruuttaa tilaukseni"]
    assert non_english_share(texts) == 1


def test_a_large_sorted_file_is_sampled_throughout():
    texts = ["where is my parcel"] * 8000 + ["Ich kann mich nicht anmelden"] * 2000
    assert non_english_share(texts) == pytest.approx(0.2, abs=0.04)


def test_the_check_that_prediction_uses_loads_no_detector():
    code = "import sys, everlearn.data.language as m; assert m.is_non_latin('где') and 'py3langid' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
