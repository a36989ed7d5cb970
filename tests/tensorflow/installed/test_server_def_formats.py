import tensorflow as tf

import eagerly as eg

JOBS = {"ps": {0: "p:1"}, "worker": {0: "a:1", 2: "b:1"}}


def test_server_defs_pass_both_ways():
    spec = tf.train.ClusterSpec(JOBS)
    theirs = tf.train.ServerDef(cluster=spec.as_cluster_def(), job_name="worker", task_index=2, protocol="grpc")
    ours = eg.ServerDef(JOBS, "worker", 2)
    assert tf.train.ServerDef.FromString(ours.to_proto().SerializeToString()) == theirs
    theirs.default_session_config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
    theirs.port = 1
    assert [eg.ServerDef.parse(form) for form in (theirs, theirs.SerializeToString(), str(theirs))] == [ours] * 3
    assert eg.ServerDef.parse(spec).jobs == eg.ServerDef.parse(spec.as_dict()).jobs == JOBS
