import numpy as np
import pytest

from rillflow import nn
from tests.ofrecord.datasets import coco, pixels, write_coco

IN_ORDER = {"shuffle": False, "group_by_aspect_ratio": False}


def test_objects_stay_aligned(tmp_path):
    document = coco(1)  # Its picture is 9 high and 14 wide.
    document["images"][0].update(id=0.0, height=9.0)
    document["annotations"] = [
        {"image_id": 0, "category_id": category, "bbox": box, **more}
        for category, box, more in [
            (7, [1, 1, 1, 5], {"segmentation": [[9] * 6]}),
            (90, [-2, 3.5, 30, 30], {"segmentation": [[0, 1, 2, 3, 4, 5], [6, 7] * 3]}),
            (7, [1, 1, 5, 5], {"iscrowd": 1, "segmentation": {"counts": [1]}}),
            (7, [1, 2, 3, 4], {"iscrowd": 0, "segmentation": [[8, 9] * 3]}),
        ]
    ]
    files, ids, sizes, *objects = nn.COCOReader(*write_coco(tmp_path, document), 2)()
    boxes, labels, points, indices = (x.numpy()[1].tolist() for x in objects)
    np.testing.assert_array_equal(nn.image.decode(color_space="RGB")(files).numpy()[1], pixels(0))
    assert (ids.tolist(), sizes.tolist()) == ([0, 0], [[9, 14]] * 2)
    assert (boxes, labels) == ([[0, 3.5, 13, 8], [1, 2, 3, 5]], [2, 1])
    assert points == [[0, 1], [2, 3], [4, 5], *[[6, 7]] * 3, *[[8, 9]] * 3]
    assert indices == [[k, *owner] for owner in [(0, 0), (1, 0), (0, 1)] for k in range(3)]


def test_images_without_annotations(tmp_path):
    document = coco(4)
    document["annotations"][0]["keypoints"] = [1, 1, 2] * 9 + [0, 0, 0]
    document["annotations"][1]["keypoints"] = [1, 1, 2] * 10
    del document["annotations"][2]
    paths = write_coco(tmp_path, document)
    assert nn.COCOReader(*paths, 4, **IN_ORDER)()[1].tolist() == [0, 2, 0, 2]
    batch = nn.COCOReader(*paths, 4, remove_images_without_annotations=False, **IN_ORDER)()
    assert batch[1].tolist() == [0, 1, 2, 3]
    assert [x.numpy()[1].shape for x in batch[3:]] == [(0, 4), (0,), (0, 2), (0, 3)]


def test_batches_are_grouped_by_shape_also_in_a_graph(tmp_path):
    reader = nn.COCOReader(*write_coco(tmp_path, coco()), 2, shuffle=False)  # 3, 4 and 5 are tall.
    graph = nn.Graph.trace(lambda: reader()[1])
    assert [graph().tolist() for _ in range(6)] == [[0, 1], [2, 0], [3, 4], [5, 3], [1, 2], [4, 5]]


def test_each_epoch_is_shuffled_anew(tmp_path):
    reader = nn.COCOReader(*write_coco(tmp_path, coco()), 6, True, 1, False)
    first, second = (reader()[1].tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(6))


def test_a_missing_picture_loses_no_other(tmp_path):
    reader = nn.COCOReader(*write_coco(tmp_path, coco()), 2, **IN_ORDER)
    (tmp_path / "1.png").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError, match=r"1\.png"):
        reader()
    (tmp_path / "away").rename(tmp_path / "1.png")
    assert reader()[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("images", {"id": 1}, "id 1 is used twice"),
        ("images", {"width": 0}, "width must be positive"),
        ("annotations", {"image_id": 9}, "image_id 9 is not listed"),
        ("annotations", {"category_id": "7"}, "category_id '7' is not listed"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox must be 4"),
        ("annotations", {"segmentation": [[1, 2, 3]]}, "segmentation must be"),
    ],
)
def test_a_fault_is_located(tmp_path, part, change, words):
    (document := coco(2))[part][1].update(change)
    with pytest.raises(ValueError, match=rf"instances.json is not .* in {part}\[1\], {words}"):
        nn.COCOReader(*write_coco(tmp_path, document), 1)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"images": [], "categories": []}'])
def test_a_file_without_images(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json (is not in COCO's|has no annotated)"):
        nn.COCOReader(path, tmp_path, 1)
