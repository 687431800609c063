import pytest
from torch.utils.data import DataLoader

import streambatch as sb
from streambatch.toolkits.espnet import build_batch_sampler

CRASHES = ("folded_min_size_crash", "folded_category_too_small")
REFUSED = {
    "unsorted_empty": "lists no items",
    "folded_fold_count": "fold_lengths has 1 entries for 2 shape files",
    "length_key_mismatch": "lacks the id '3'",
    "numel_key_mismatch": "lacks the id '3'",
    "numel_ragged_padded": "differ in the dimensions after the first",
    "length_bad_order": "sort_in_batch='random' is not known",
}


def sampler(folder, given):
    options = {"batch_size": 1, "batch_bins": 1, **given, "shape_files": []}
    for number, shapes in enumerate(options.pop("shapes")):
        options["shape_files"].append(folder / f"shape{number}")
        options["shape_files"][-1].write_text(
            "".join(f"{at} {','.join(map(str, shape))}\n" for at, shape in enumerate(shapes))
        )
    if categories := options.pop("categories", None):
        options["utt2category_file"] = folder / "utt2category"
        options["utt2category_file"].write_text("".join(f"{at} {name}\n" for at, name in enumerate(categories)))
    return build_batch_sampler(**options)


@pytest.mark.cases("conformance/espnet_samplers.json", lambda case: True)
def test_batches_are_espnets_but_for_its_crashes(case, tmp_path):
    if case["id"].endswith(CRASHES):
        assert sorted(int(key) for batch in sampler(tmp_path, case["input"]) for key in batch) == list(
            range(len(case["input"]["shapes"][0]))
        )
    elif "error" in case:
        with pytest.raises(sb.OptionError, match=REFUSED[case["id"].partition("/")[2]]):
            sampler(tmp_path, case["input"])
    else:
        assert [list(map(int, batch)) for batch in sampler(tmp_path, case["input"])] == case["expected"]["batches"]


@pytest.mark.parametrize(
    "text", ["a 3,2\nb 9,2\nc 5,2\n", "\ufeffa\t3,2\r\n\r\nb  9, 2 \r\n c 5,2", "a 3,2\rb 9,2\rc 5,2\r"]
)
def test_it_is_a_batch_sampler_whatever_the_white_space(tmp_path, text):
    (tmp_path / "shape").write_bytes(text.encode())
    batches = build_batch_sampler("numel", 0, 15, [str(tmp_path / "shape")])
    assert list(DataLoader({"a": 1, "b": 2, "c": 3}, batch_sampler=batches, collate_fn=list)) == [[3, 1], [2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a 3\nb 4.5\n", r"shape:2: b 4.5"), ("a 3\nb\n", "shape:2"), ("b 3\na 4\nb 5\n", "shape:3: b 5 repeats")],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    (tmp_path / "shape").write_text(text)
    with pytest.raises(sb.Error, match=message):
        build_batch_sampler("length", 0, 15, [tmp_path / "shape"])
