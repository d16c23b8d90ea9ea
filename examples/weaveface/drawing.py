"""Faces drawn on their image."""

from PIL import Image, ImageDraw

from weaveface.faces import Faces

LANDMARK_COLOURS = ("red", "cyan", "yellow", "magenta", "dodgerblue")


def draw_faces(image: Image.Image, faces: Faces) -> None:
    """Draws boxes, landmarks and, where a face is large enough to leave room, its score onto `image`."""
    canvas = ImageDraw.Draw(image)
    for box, score, landmarks in zip(
        faces.boxes.tolist(), faces.scores.tolist(), faces.landmarks.tolist(), strict=True
    ):
        side = min(box[2] - box[0], box[3] - box[1])
        stroke = max(1, round(side / 50), max(image.size) // 1500)
        canvas.rectangle(box, outline="lime", width=stroke)
        for point, colour in zip(landmarks, LANDMARK_COLOURS, strict=False):
            canvas.circle(point, stroke, fill=colour)
        if side >= 30:
            size = max(10, side // 6)
            corner = (box[0], max(0, box[1] - 1.3 * size))
            canvas.text(corner, f"{score:.2f}", "white", font_size=size, stroke_width=1, stroke_fill="black")
