"""A sentence about the push of an artifact to the Hub."""

from onnxkiln_workers.contract.job import Publication


def describe(publication: Publication) -> str:
    place, error = publication.repository, publication.error
    match publication.status:
        case "published":
            return f"Published to {place}: {publication.url}"
        case "waiting":
            return f"The artifact goes to {place} once the gates have passed."
        case "pending" if error:
            return f"Not yet published to {place}; the service will try again. {error}"
        case "pending":
            return f"Publishing to {place}."
        case "failed":
            return f"Not published to {place}. {error} Submit the request again to try once more."
        case "superseded":
            return f"Not published: a newer artifact takes its place in {place}."
    return f"Not published to {place}, since the job did not pass."
