from datetime import timedelta

import sqlalchemy as sa

from onnxkiln_workers.jobs.db.database import clock, writing
from onnxkiln_workers.jobs.db.tables import jobs, workers
from tests.workers.jobs.runs import begin, hire, submit


def test_every_job_of_a_run_says_when_its_worker_was_last_heard_until_it_beats_again(home):
    hire(home)
    begin(home, first := submit(home))
    ids = first.id, submit(home).id
    with writing(home.engine) as connection:
        heard = clock(connection) - timedelta(minutes=1)
        connection.execute(sa.update(workers).values(heartbeat_at=heard))
        connection.execute(sa.update(jobs).values(started_at=heard - timedelta(minutes=1)))
    assert [home.jobs.get(one).worker_lost_at for one in ids] == [heard, heard]
    hire(home)
    assert [home.jobs.get(one).worker_lost_at for one in ids] == [None, None]
