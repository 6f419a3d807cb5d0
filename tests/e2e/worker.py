"""Uses the example worker as a Celery task would. python_worker.rs runs this, and ends the lease named `doomed`."""

import unittest
import uuid

import kubernetes

from sandpool import AlreadyRan, Lease, LeaseError, LeaseLost

kubernetes.config.load_kube_config()


def lease(pool="windows", **options):
    return Lease(pool, namespace="lab", **options)


class Worker(unittest.TestCase):
    def test_heartbeats_outlive_the_window_and_a_second_delivery_gets_no_vm(self):
        analysis = {"analysis_id": uuid.uuid4(), "sample_name": "naïve'.exe", "stale_lease_seconds": 3}
        with lease(**analysis) as vm:
            self.assertIn(vm.vmid, range(9100, 9104))
            self.assertEqual((vm.node, len(vm.addresses) > 0), ("pve1", True))
            self.assertFalse(vm.lost.wait(7))
            vm.check()
        with self.assertRaises(AlreadyRan) as raised, lease(**analysis):
            self.fail("the sample ran twice")
        self.assertEqual(raised.exception.reason, "Succeeded")
        with lease(**analysis, attempt=2) as vm:
            vm.check()

    def test_an_exception_fails_the_job_and_passes_through(self):
        with self.assertRaises(ZeroDivisionError), lease(stage="crashes"):
            raise ZeroDivisionError

    def test_a_lost_lease_is_noticed(self):
        with self.assertRaises(LeaseLost) as raised, lease(stage="doomed", stale_lease_seconds=5) as vm:
            self.assertTrue(vm.lost.wait(60))
        self.assertEqual(raised.exception.reason, "LeaseReleased")

    def test_a_stage_that_someone_else_ends_is_lost_too(self):
        with self.assertRaises(LeaseLost) as raised, lease(stage="ended", stale_lease_seconds=5) as vm:
            ending = {"metadata": {"annotations": {"finish.sandpool.dev/ended": "succeeded"}}}
            place = ("sandpool.dev", "v1alpha1", "lab", "analysisjobs", vm.name)
            kubernetes.client.CustomObjectsApi().patch_namespaced_custom_object(*place, ending)
            self.assertTrue(vm.lost.wait(60))
        self.assertEqual(raised.exception.reason, "Succeeded")

    def test_a_worker_that_may_not_read_its_job_does_not_wait_for_ever(self):
        class Blind(kubernetes.client.CustomObjectsApi):
            def get_namespaced_custom_object(self, group, version, _, *rest, **options):
                return super().get_namespaced_custom_object(group, version, "forbidden", *rest, **options)

        with self.assertRaises(kubernetes.client.ApiException) as raised, lease("nowhere", api=Blind()):
            self.fail("there is no such pool")
        self.assertEqual(raised.exception.status, 403)

    def test_a_job_that_gets_no_vm_says_why(self):
        with self.assertRaises(LeaseError) as raised, lease("nowhere", queue_timeout_seconds=1):
            self.fail("there is no such pool")
        self.assertEqual(raised.exception.reason, "QueueTimeout")


unittest.main()
