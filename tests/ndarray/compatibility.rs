//! Code that compiles against the last release, and that a new trait or element type could break.

use anyhow::Result;
use cuda_graph_ndarray::{Backend, DeviceArray, Element, Pipeline, Traced};
use ndarray::{Ix0, Ix1, array};

type Floats = Traced<f32, Ix1>;

#[test]
fn a_cast_takes_the_type_of_the_mask_that_its_use_needs() -> Result<()> {
    let mut masks = Pipeline::new(&Backend::cpu(), |t, x: Floats| {
        let mut found = t.zeros(2);
        found |= x.gt(0.0);
        (
            (!x.cast()).select(5.0, &x),
            (!x.cast()).any(),
            (x.cast() & x.lt(1.0)).cast::<f32>(),
            (x.cast() | x.cast()).all(),
            found.cast::<f32>(),
        )
    });
    let (filled, any, both, all, found) = masks.run(array![0.0, 0.5])?;
    assert_eq!(filled, array![5.0, 0.5]);
    assert_eq!((any.into_scalar(), all.into_scalar()), (true, false));
    assert_eq!([both, found], [array![0.0, 1.0], array![0.0, 1.0]]);
    Ok(())
}

#[test]
fn a_negated_cast_is_a_mask_whatever_its_use() -> Result<()> {
    let mut is_zero = Pipeline::new(&Backend::cpu(), |_, x: Floats| {
        (!x.cast(), (!x.cast()).cast::<f32>())
    });
    let (mask, ones) = is_zero.run(array![0.0, 0.5])?;
    assert_eq!(mask.to_string(), "[true, false]");
    assert_eq!(ones, array![1.0, 0.0]);
    Ok(())
}

#[test]
fn an_integer_literal_that_nothing_else_types_is_an_i32() -> Result<()> {
    let backend = Backend::cpu();
    let mut counts = Pipeline::new(&backend, |t, x: Floats| {
        (
            x.gt(0.0).select(1, 0).sum(),
            (1 + t.scalar(-3)).abs(),
            t.for_loop(3, t.scalar(0), |i, total| total + i),
        )
    });
    let (positive, two, total) = counts.run(array![1.0, -1.0])?;
    let positive = positive.into_scalar();
    assert_eq!(std::any::type_name_of_val(&positive), "i32");
    assert_eq!((usize::try_from(positive)?, f64::from(positive)), (1, 1.0));
    assert_eq!(
        (two.into_scalar().pow(2), total.into_scalar().pow(2)),
        (4, 9)
    );

    let mut next = Pipeline::new(&backend, |_, n: Traced<_, Ix0>| n + 1);
    assert_eq!(next.run(2)?.into_scalar(), 3);
    let stored = DeviceArray::from_array(&backend, &array![-1])?;
    assert_eq!(stored.to_array()?, array![-1]);
    Ok(())
}

#[test]
fn an_element_bound_hides_no_item_of_a_users_trait() {
    trait Mine {
        type Raw;
        const KIND: u8;
        fn scalar(self) -> Self::Raw;
    }

    impl Mine for f32 {
        type Raw = u32;
        const KIND: u8 = 7;

        fn scalar(self) -> u32 {
            self.to_bits()
        }
    }

    fn describe<T: Element + Mine>(x: T) -> (u8, T::Raw) {
        (T::KIND, x.scalar())
    }
    assert_eq!(describe(0.0_f32), (7, 0));
}
