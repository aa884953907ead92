#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::pg_tests::{failure, show};
    use crate::{Error, Lsn, ReplicationOrigin, transaction};

    #[pg_test]
    fn origin_names_are_checked_as_the_server_does() {
        assert_eq!(failure(|| ReplicationOrigin::create("pg_mine")), "42939");
        for name in ["any", "NONE"] {
            assert_eq!(
                ReplicationOrigin::create(name).is_err(),
                crate::pg::compat::MAJOR >= 16
            );
        }
        for name in [String::new(), "a\0b".into(), "x".repeat(513)] {
            assert!(matches!(
                ReplicationOrigin::create(&name),
                Err(Error::InvalidOriginName)
            ));
        }
        let origin = ReplicationOrigin::find_or_create("it's é").unwrap();
        assert_eq!(
            ReplicationOrigin::find_by_id(origin.id()).unwrap().as_ref(),
            Some(&origin)
        );
        assert!(matches!(
            ReplicationOrigin::create("it's é"),
            Err(Error::DuplicateOrigin { .. })
        ));
        origin.clone().drop().unwrap();
        assert!(matches!(
            origin.advance(1.into()),
            Err(Error::UndefinedOrigin { .. })
        ));
        ReplicationOrigin::create("heir to its id").unwrap();
        assert_eq!(failure(|| origin.progress(false)), "42704");
    }

    #[pg_test]
    fn advance_moves_backward_only_when_asked() {
        let origin = ReplicationOrigin::create("advancing").unwrap();
        origin.advance(200.into()).unwrap();
        origin.advance(100.into()).unwrap();
        assert_eq!(origin.progress(true).unwrap(), Lsn::from(200));
        origin.move_to(100.into()).unwrap();
        assert_eq!(origin.setup_session().unwrap().progress(), Lsn::from(100));
        origin.drop().unwrap();
    }

    #[pg_test]
    fn a_session_that_is_dropped_inside_attribute_is_released() {
        let [held, other] = ["held", "other"].map(|name| ReplicationOrigin::create(name).unwrap());
        let (session, now) = (held.setup_session().unwrap(), pgrx::datum::now());
        let release = || {
            drop(session);
            Ok(())
        };
        let nested = || other.attribute(2.into(), now, release);
        other.attribute(1.into(), now, nested).unwrap();
        assert_eq!(
            show("SELECT pg_replication_origin_session_is_setup()"),
            "(f)"
        );
        held.drop().unwrap();
    }

    #[pg_test]
    fn a_transaction_of_our_own_needs_an_idle_worker() {
        assert!(matches!(
            transaction(|| Ok(())),
            Err(Error::InTransaction { .. })
        ));
    }
}
